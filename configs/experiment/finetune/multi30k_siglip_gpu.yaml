# @package _global_
# multi30k_siglip for a GPU and all of Multi30K, in about five passes. It has not been run yet, so it is untuned.
defaults:
  - multi30k_siglip
  - _self_

objectives:
  contrastive: {extra_images: 7}
  translation_distillation: {enabled: false}    # here all of Multi30K's translations have their photos
data:
  language_smoothing: 0.3
  language_weights: {en: 1, de: 1, cs: 1}
batch:
  pairs: 512
  per_device: auto
optim:
  warmup_steps: 200
trainer:
  max_steps: 3500
validation:
  every_steps: 250
  pairs: 2048
