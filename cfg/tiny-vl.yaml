# For tests only. ALBEF starts from random weights, and both models learn synthetic shapes but not photographs.
vl:
  steps: 10
  batch_size: 8
  max_tokens: 12
  image_size: 32
  smallest_crop: 0
  learning_rate: 0.002
  warmup_steps: 0
  lr_decay_epochs: 0
  validate_every: 5

albef:
  random_init_hidden_size: 32
  vision_layers: 1
  text_layers: 1
  fusion_layers: 2
  projection_size: 16
  queue_size: 16
  teacher_ema_decay: 0.9
  rerank_top_k: 4
  grad_cam_layer: 0

mcb:
  vision_model: timm/resnet18.a1_in1k
  sketch_size: 256
  mfb_output_dim: 32
  embedding_size: 16
  lstm_size: 16
  dropout: 0
  hidden_size: 32
  box_size: 32

for-mcb:
  vl: {image_size: 64, learning_rate: 0.01}
