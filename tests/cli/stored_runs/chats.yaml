# A starting point. After a change, `fei check` finds mistakes without training.
data:
  train:
    chats:
      path: chats.jsonl  # relative to this file
      # The most tokens in a row. Every row fits.
      max_length: 32
  val: 0.2  # the share that is held out, to score each epoch on
  # Memory grows with a batch's tokens, so it has at most 1,024.
  batch_size: 4

model:
  from:
    pretrained: "./llama"
    # The model is small enough to stay exact.
    weights: int8
    # The model is small, so its activations are kept.
    recompute: true
  # Only small adapters on the attention projections train. Rank 8 suits
  # 10 rows.
  lora: {rank: 2, alpha: 16, targets: ["*.q_proj", "*.k_proj", "*.v_proj", "*.o_proj"]}
  loss: softmax_cross_entropy  # of the next token, where it counts

train:
  # The rate. A wider model needs a lower one, and this is 32 wide. It
  # warms up, then falls along a cosine. Its `steps` count the updates of
  # all epochs: change both together.
  optimizer:
    adam: {lr: {warmup: {steps: 1, lr: {cosine: {lr: 0.002, steps: 15, floor: 0.0002}}}}, clip_norm: 1}
  # Passes over the training data. That is 15 updates. Many passes over
  # the same rows are learnt by heart.
  epochs: 2
  seed: 0  # decides the split, the order and the adapters' start
