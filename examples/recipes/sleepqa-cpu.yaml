# Joint training on SleepQA with dense retrieval, sized for two CPU cores.
# Add --passages, --train-questions and --output-dir. For the figures of docs/results.md, also give the output of
# sleepqa-ict-cpu.yaml as --retriever.
retriever: sentence-transformers/all-MiniLM-L6-v2
reader: google/flan-t5-small
objective: emdr2
top_k: 4 # half the default, for twice the questions in the same time
max_answer_length: 48 # 32 tokens would cut 4% of the training answers
split: never # the published passages, so that recall compares with published figures

batch_size: 8
max_steps: 220
retriever_learning_rate: 5e-5
reader_learning_rate: 3e-4
dropout: false # no question is seen twice

refresh_steps: 110
eval_steps: 110
holdout: 200
metric: f1
