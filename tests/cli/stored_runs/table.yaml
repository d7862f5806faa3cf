# A starting point. After a change, `fei check` finds mistakes without training.
data:
  train:
    csv:
      path: table.csv  # relative to this file
      # The column to predict.
      label: kind
      # What the label is. The label holds text.
      task: classification
      # Columns of dates or times. 'sold' holds dates or times such as
      # '2021-07-27'.
      dates: [sold]
      # How numbers are scaled. By the median and the quartiles, and bounded
      # against outliers.
      scaling: robust
      # The most categories that get an input each. A column with more also
      # gives the label's mean in each category.
      max_categories: 64
      # Missing values. This fills 6 gaps with the median or no category, and
      # tells the model where.
      missing: indicate
      # New categories when predicting. They get an answer, and a warning that
      # counts them.
      unknown: warn
  val: 0.2  # the share that is held out, to score each epoch on
  stratify: true  # the same share of each class
  batch_size: 16

model:
  layers:
    # An ensemble of small networks. More members are a little better, and
    # slower. There is one unit for each class: big, small.
    - tabm: {units: 2, members: 2, width: 8, bins: 4, numbers: $numbers, embedding: 8}
  loss: {softmax_cross_entropy: {smoothing: 0.02}}

train:
  optimizer:
    adamw:
      # The rate falls to 0 over all epochs. Change `steps` in proportion to them.
      lr: {warmup: {steps: 12, lr: {cosine: {lr: 3e-3, steps: 348}}}}
      weight_decay: 0.1
      betas: [0.9, 0.95]
      ema_decay: 0.5
  metrics: [accuracy]
  epochs: 2  # the most passes over the training data
  callbacks: [{early_stopping: {patience: 40, restore_best: true}}]
  refit: true  # then train anew on all rows, up to the best epoch
  seed: 0  # decides the split, the order and the starting weights
