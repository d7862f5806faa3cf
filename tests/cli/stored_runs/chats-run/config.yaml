# Written by fei: the config of this run, with its bases and overrides applied.
data:
  train:
    chats: {path: /project/chats.jsonl, max_length: 32}
  val: 0.2
  batch_size: 4
model:
  from: {pretrained: /project/llama, weights: int8, recompute: true}
  lora:
    rank: 2
    alpha: 16
    targets: ['*.q_proj', '*.k_proj', '*.v_proj', '*.o_proj']
  loss: softmax_cross_entropy
train:
  optimizer:
    adam:
      lr:
        warmup:
          steps: 1
          lr:
            cosine: {lr: 0.002, steps: 15, floor: 0.0002}
      clip_norm: 1
  epochs: 2
  seed: 0
