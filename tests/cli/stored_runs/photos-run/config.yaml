# Written by fei: the config of this run, with its bases and overrides applied.
data:
  train:
    image_folder: {path: /project/photos}
  val: 0.2
  drop_last: true
  batch_size: 2
model:
  from: {pretrained: /project/resnet, cut: pooled}
  layers:
  - batch_norm: {momentum: 0.8, eps: 0.0001, name: new_head.norm}
  - dropout: {rate: 0.2}
  - fully_connected: {units: $classes, name: scores}
  initializers: {scores.weight: 0}
  fixed:
  - {up_to: pooled}
  loss: softmax_cross_entropy
train:
  optimizer:
    adamw:
      lr:
        cosine: {lr: 0.05, steps: 80, floor: 0.001}
      weight_decay: 0.01
  metrics: [accuracy]
  epochs: 2
  seed: 0
