# The paper's first stage, the inverse cloze task. Never run at this size: see docs/paper.md.
# emdr2 pretrain ict --config ict.yaml --passages ... --output-dir runs/ict
retriever: google-bert/bert-base-uncased
shared_towers: false
pooling: cls
passage_format: pair
retriever_max_length: 256
split: never
index_dtype: float16

max_steps: 100000
batch_size: 4096 # our choice; lower it to fit
keep_sentence: 0.1 # Megatron-LM's value
learning_rate: 1e-4 # likewise
warmup_ratio: 0.01
weight_decay: 0.1
max_grad_norm: 1.0
seed: 1234
precision: auto
low_memory: true
