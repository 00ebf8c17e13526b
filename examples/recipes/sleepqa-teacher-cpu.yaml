# A frozen flan-t5-base teaches the dense retriever on SleepQA, sized for two CPU cores.
# Add --model, --train-questions and --output-dir: see docs/results.md.
teacher: google/flan-t5-base
freeze: [reader]

# Judging a passage costs four times as much as learning to embed it, so the teacher sees few of a deeper pool.
top_k: 2
pool_size: 10
pool_picks: 1

max_steps: 100
retriever_learning_rate: 1e-4
dropout: false # no question is seen twice
refresh_steps: 0
holdout: 0
