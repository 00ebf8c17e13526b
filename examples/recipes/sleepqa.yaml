# The `small` preset on SleepQA, sized for two CPU cores. docs/results.md has the commands and the scores.
# The time goes to the two parts that gain most, which are the re-ranker and the span reader.
freeze: [reader, question_tower]
rerank_top_k: 24 # rerank_margin leaves about a third of them
pool_size: 5
top_k: 2
span_reader_layers: 4

max_steps: 400
reranker_learning_rate: 5e-5
span_reader_learning_rate: 5e-5
lexical_learning_rate: 2e-3
dropout: false # no question is seen twice

holdout: 200
eval_steps: 0
