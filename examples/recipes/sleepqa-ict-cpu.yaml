# An inverse cloze warm-up on SleepQA's passages, for sleepqa-cpu.yaml to start from. It sees no questions.
# Add --passages and --output-dir: see docs/results.md.
retriever: sentence-transformers/all-MiniLM-L6-v2
split: never
keep_sentence: 1.0 # SleepQA's questions repeat the words of the sentence that answers them

batch_size: 32
max_steps: 100
learning_rate: 5e-5
dropout: false # no passage is seen twice
