# The `small` preset on SleepQA, with or without its span reader, sized for two CPU cores.
# Add --model, --train-questions and --output-dir: see docs/results.md.
# The re-ranker is most of a step's cost, so these are shallower than the preset's, for more questions in the time.
rerank_top_k: 8
pool_size: 6
top_k: 2

fit_weights: 200
max_steps: 300
reranker_learning_rate: 3e-5
dropout: false # no question is seen twice

holdout: 200
eval_steps: 0
