# The paper's settings for Natural Questions. Never run at this size: see docs/paper.md.
# emdr2 train --config nq.yaml --passages ... --train-questions ... --eval-questions ... --output-dir ...
model: runs/mss
epochs: 10
batch_size: 64

split: never
index_dtype: float16
top_k: 50
distinct_passages: false
objective: emdr2_token
prior_weight: 0
neighbor_padding: true
retriever_max_length: 256
reader_max_length: 512
max_answer_length: 32

learning_rate: 2e-5
warmup_ratio: 0.01
weight_decay: 0.1
max_grad_norm: 1.0
seed: 1234
precision: auto
micro_batch_size: 1
low_memory: true

refresh_steps: 500
async_refresh: true
eval_steps: 500
metric: exact_match
holdout: 0 # the paper trains on every training question
