# ALBEF and MCB on a laptop: frozen vision backbones, whose features are cached.
vl:
  steps: 1000
  batch_size: 32
  max_tokens: 24
  image_size: 224
  smallest_crop: 0
  answer_vocab_size: 500
  learning_rate: 0.0001
  warmup_steps: 30
  lr_decay_epochs: 0
  validate_every: 100

albef:
  text_layers: 3
  fusion_layers: 2
  frozen_layers: 1
  frozen_vision: true
  pooled_grid_size: 7
  dropout: 0
  queue_size: 512
  teacher_ema_decay: 0.98
  rerank_top_k: 10
  rerank_itc_weight: 0.5  # After a short run, ITM alone ranks worse than ITC.
  grad_cam_layer: 0

mcb:
  sketch_size: 2048
  mfb_output_dim: 256
  mfb_signed_sqrt: false
  projection_lr_multiplier: 0.05
  pooling_output_scale: 8
  embedding_size: 128
  embedding_init_range: 1.7
  lstm_size: 256
  hidden_size: 128
  box_size: 256

for-mcb:
  vl: {learning_rate: 0.002, warmup_steps: 0}
# In these tasks the label depends on whether the text matches the image, which neither input shows alone.
for-mcb-entailment:
  mcb: {standardize_inputs: true, sketch_signed_sqrt: false, glimpses: 0}
for-mcb-grounding:
  mcb: {standardize_inputs: true, sketch_signed_sqrt: false}
for-albef-entailment: &albef-matching
  vl: {image_size: 128, learning_rate: 0.0003, warmup_steps: 10, validate_every: 50}
  albef:
    text_layers: 1
    fusion_layers: 1
    frozen_layers: 0
    pooled_grid_size: 4
    distillation_weight: 0
    itc_classifier: true
for-albef-assignment: *albef-matching
for-albef-nlvr: *albef-matching
for-albef-grounding:
  vl: {image_size: 128, learning_rate: 0.0003, warmup_steps: 10}
  albef: {text_layers: 1, fusion_layers: 1, frozen_layers: 0, pooled_grid_size: 0, grounding_method: itc}
for-albef-retrieval:
  # For one CPU core without bfloat16. At 224 pixels it needs 14 minutes to cache the features of 1,700 images, and
  # it takes under 100 steps in ten minutes, which is too few for a slow teacher and a long queue.
  vl: {image_size: 128, learning_rate: 0.0004, warmup_steps: 10}
  albef: {pooled_grid_size: 8, queue_size: 64, teacher_ema_decay: 0.8}
