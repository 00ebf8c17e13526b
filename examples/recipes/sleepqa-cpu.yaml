# Joint training on SleepQA with dense retrieval, sized for two CPU cores.
# Add --passages, --train-questions, --test-questions and --output-dir: see docs/results.md.
retriever: sentence-transformers/all-MiniLM-L6-v2
reader: google/flan-t5-small
objective: emdr2
top_k: 8
split: never # the published passages, so that recall compares with published figures

batch_size: 8
max_steps: 100
retriever_learning_rate: 5e-5
reader_learning_rate: 2e-4
dropout: false # no question is seen twice

refresh_steps: 50
eval_steps: 50
holdout: 100
metric: f1
