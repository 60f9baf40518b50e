# @package _global_
# The best recipe for two CPU cores: SigLIP 2's text tower, on all of Multi30K's languages. It needs the regions of
# m3p extract --detector grid --model google/siglip2-base-patch16-224, and parallel text in en-cs and en-fr.
model:
  init: google/siglip2-base-patch16-224
  dropout: 0.0
  temperature: 0.014
  hubness_correction: 0.4
objectives:
  mc_vlm: {enabled: false}
  contrastive: {extra_images: 39, self_normalisation: 0.1}
  translation_distillation: {enabled: true, weight: 12.0}
data:
  caption_languages: [en, de, fr, cs]
  parallel_languages: [en, fr, cs]    # these two have a fifth of the captions that German has
  max_text_tokens: 64
  language_smoothing: 0.0
  language_weights: {en: 1.2, de: 2.8, cs: 1.2, en-cs: 6}
batch:
  pairs: 40
  parallel: 24
  per_device: 40
optim:
  lr: 3.5e-5
  word_lr_scale: 40
  warmup_steps: 20
  blend_with_init: 0.3
trainer:
  max_steps: 780
validation:
  every_steps: 780
  pairs: 40
  texts: 24
