# A starting point. After a change, `fei check` finds mistakes without training.
data:
  train:
    image_folder:
      path: photos  # relative to this file; one subfolder for each class
      # Images are resized, cropped and normalized as for its own training.
  val: 0.2  # the share that is held out, to score each epoch on
  # A flip helps if it keeps the class, but a frozen model then runs in
  # every epoch.
  # transforms: [random_flip]
  drop_last: true  # batch norm needs full batches
  batch_size: 2

model:
  # The new layers follow the cut. It is the model's summary of each
  # example.
  from: {pretrained: "./resnet", cut: pooled}
  layers:
    # Models differ widely in the scale of their features, so normalize them.
    - batch_norm: {momentum: 0.8, eps: 1e-4, name: new_head.norm}
    - dropout: {rate: 0.2}  # raise it if val_loss starts to climb
    - fully_connected: {units: $classes, name: scores}
  initializers: {scores.weight: 0}  # random scores would only add noise
  # Train only the new head. 8 training rows are too few to tune 1,268
  # parameters reliably. Or give --no-freeze.
  fixed: [{up_to: pooled}]
  loss: softmax_cross_entropy

train:
  # The rate falls along a cosine, so that the last epochs settle. Its
  # `steps` count the updates of all epochs: change both together.
  optimizer:
    adamw: {lr: {cosine: {lr: 0.05, steps: 80, floor: 0.001}}, weight_decay: 0.01}
  metrics: [accuracy]
  # Passes over the training data. The frozen model runs once for each
  # row, so epochs cost little.
  epochs: 2
  seed: 0  # decides the split, the order and the dropout
