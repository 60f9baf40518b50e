# Every key, with its default for pretraining. m3p/config/settings.py holds the types and limits.
run_dir: ???                  # the run's one folder; the same command again resumes from it
seed: 0
strategy: ddp                 # ddp, zero1, zero2 or zero3
logger: tensorboard           # tensorboard, wandb or mlflow; metrics.jsonl is always written

model:
  init: ???                   # an m3p model or run, or a BERT, XLM-R, ModernBERT or SigLIP 2; null is from scratch
  layers: null                # with init: keep only its first N layers
  width: null                 # from scratch only
  heads: null                 # from scratch only
  dropout: 0.1
  attention_dropout: ${.dropout}
  freeze_words: false         # keep the word embeddings as init has them
  temperature: 0.05           # the embeddings' cosine is divided by this
  hubness_correction: 0.0     # when an image ranks captions, the weight of a penalty on those that suit many images
  image_embedding: null       # direct from the regions, or encoder; null is as init has it, or else direct
  fusion: null                # joint, or concat for the Kiela-Bottou baseline; null is as init has it, or else joint
  concat_alpha: null          # the text's weight in the concatenation; null is as init has it, or else 0.5
  concat_pooling: null        # of the regions, mean or max; null is as init has it, or else mean

data:
  root: null                  # the folder that `m3p prepare` wrote
  sources: {}                 # or several, mixed: NAME: {root: DATA, weight: W}; without weights, by their size
  caption_parts: null         # such as [main,translated]; null takes all
  caption_languages: [en]     # the languages that are paired with images
  text_languages: null        # such as [en,de]; null takes all that were prepared
  parallel_languages: null    # parallel text is used if both its languages are among these; null takes all
  regional_variants: true     # a language also selects its regional forms: en takes en_us and en_gb
  language_smoothing: 0.3     # language i is drawn in proportion to (its share of the lines) ** this
  language_weights: {}        # and then to its weight here, as in {de: 2, en-cs: 3}; any other has 1
  switching:
    alpha: 0.5                # the share of pairs that are code-switched
    beta: 0.5                 # in those, the chance that a word with a translation is replaced
    languages: null           # such as [de,ja]; null takes every dictionary of a caption language
    restore_case: true        # spell translations as the data set's text in that language does: Hund, not hund
  max_caption_tokens: 64      # both limits include the start and end tokens; a longer caption is cut
  max_text_tokens: 128
  split_long_lines: true      # show a random piece of a longer line each time, not always its start
  token_mask_rate: 0.15
  region_mask_rate: 0.15
  negatives: 1                # for each pair
  negative_group: 8           # negatives come from fixed groups of this many consecutive pairs
  hard_negatives:             # drawn by the embeddings' similarity, so only with objectives.contrastive
    share: 0.5
    after_steps: 4000         # until then all are random; a new matching head learns nothing from hard ones
  shuffle_window: 32          # how many shards are shuffled together
  workers: null               # loader processes a rank; null is 0 on a CPU and up to 8 on a GPU

streams: {}                   # your own: NAME: {_target_: package.Class}, and +batch.NAME=N

objectives:                   # your own: NAME: {_target_: package.Class}
  xmlm: {enabled: true, weight: 1.0}
  mc_mlm: {enabled: "${differs:${model.fusion},concat}", weight: 1.0}    # these two predict one modality from the
  mc_mrm: {enabled: "${differs:${model.fusion},concat}", weight: 1.0}    # other, which only a joint encoder can
  mc_vlm: {enabled: true, weight: 1.0}
  # These are not in the paper.
  contrastive: {enabled: true, weight: 1.0, extra_images: 0, self_normalisation: 0.0}
  tlm: {enabled: false, weight: 1.0}
  translation_contrastive: {enabled: false, weight: 1.0, temperature: 0.15, anchored: true}
  translation_distillation: {enabled: false, weight: 8.0, teacher: en}

batch:
  pairs: 256                  # image-caption pairs a step, over all ranks
  texts: 256                  # lines of plain text a step, over all ranks
  parallel: 256               # sentence pairs a step, over all ranks
  per_device: auto            # the most pairs in a micro-batch; auto is all that fit a GPU, and 32 on a CPU

optim:                        # AdamW, with a linear warm-up
  lr: 1.0e-4
  word_lr_scale: 1.0          # the word embeddings' rate is this many times lr
  new_lr_scale: 1.0           # likewise for the weights that model.init lacks
  warmup_steps: 4000
  decay_steps: null           # the rate falls linearly to 0 after this step; null is inverse square root decay
  betas: [0.9, 0.98]
  eps: 1.0e-6
  weight_decay: 0.01          # not on biases and layer norms
  clip: 5.0                   # the largest gradient norm
  blend_with_init: 0.0        # after the last step, move the weights this share of the way back to model.init

trainer:
  max_steps: 100000
  accelerator: auto           # cuda or cpu; auto refuses to fall back to the CPU if there are GPUs
  devices: null               # ranks on each machine; null is every GPU, or one CPU process
  precision: auto             # fp32, bf16 or fp16; auto is bf16 where the hardware has it, else fp32
  compile: true               # fuse the steps between matrix products; needs a C++ compiler
  deterministic: false        # make a GPU repeat and resume bit for bit, at some cost in speed
  activation_checkpointing: false
  offload_optimizer: false    # keep the optimiser in host memory (ZeRO only)
  log_every_n_steps: 10
  timeout_minutes: 30         # how long a rank waits for another, or for its loader, that has gone silent
  profiler: null              # pytorch writes a trace to RUN/profile; simple and advanced write timings there
  callbacks: {}               # Lightning callbacks: NAME: {_target_: package.Class}

validation:                   # also after the first step and the last
  enabled: true
  every_steps: 1000
  pairs: 2048                 # at most this many, the same ones each time
  texts: 2048
  recall:                     # the checkpoint with the best mean recall is kept, and is what m3p export takes
    enabled: false
    languages: null           # null is data.caption_languages
    max_images: 1014
    scoring: null             # rerank, embeddings or exhaustive; null is the first that the objectives allow
    match_weights: [0, 0.1, 0.25, 0.5, 1, 2, 4, 8]    # reranking's choices; the best is saved with the model
    whole_captions: true      # as m3p evaluate reads them; false cuts them at data.max_caption_tokens
    sets: {}                  # other data sets to watch, even if this is not enabled: NAME: {root: DATA, split: val}

checkpoint:                   # also after the last step, and on SIGUSR1 or SIGTERM
  every_steps: 5000
  every_minutes: 30
  keep: 3
  keep_every: null            # also save at every multiple of this step, and never prune those
