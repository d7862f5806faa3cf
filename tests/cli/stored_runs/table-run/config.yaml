# Written by fei: the config of this run, with its bases and overrides applied.
data:
  train:
    csv:
      path: /project/table.csv
      label: kind
      task: classification
      dates: [sold]
      scaling: robust
      max_categories: 64
      missing: indicate
      unknown: warn
  val: 0.2
  stratify: true
  batch_size: 16
model:
  layers:
  - tabm: {units: 2, members: 2, width: 8, bins: 4, numbers: $numbers, embedding: 8}
  loss:
    softmax_cross_entropy: {smoothing: 0.02}
train:
  optimizer:
    adamw:
      lr:
        warmup:
          steps: 12
          lr:
            cosine: {lr: 0.003, steps: 348}
      weight_decay: 0.1
      betas: [0.9, 0.95]
      ema_decay: 0.5
  metrics: [accuracy]
  epochs: 2
  callbacks:
  - early_stopping: {patience: 40, restore_best: true}
  refit: true
  seed: 0
