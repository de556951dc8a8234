# 64 pixels, for the best image quality per minute on a laptop.
checkpoint_minutes: 2

data:
  validation_share: 0.05
  zoom: 1

encoder:
  backbone: resnet18
  image_size: 128
  embedding_size: 128
  dropout: 0.3

generator:
  latent_dim: 64
  condition_dim: 32
  initial_widths: [256, 128]
  width: 32
  refined_widths: [32, 16]
  residual_blocks: 1
  channel_gates: true

discriminator:
  type: projected
  contrastive_weight: 0.35

pretrain:
  steps: 1200
  lr_decay: 0.9
  cached_crops: 2
  validate_every: 200

train:
  steps: 6000
  batch_size: 16
  learning_rate: 0.0015
  generator_lr_multiplier: 2.5
  orthogonalize_gradients: true
  betas: [0, 0.99]
  image_conditioning_fraction: 0
  diffaugment_ramp_epochs: [10, 60]
  kl_weight: 3
  damsm_weight: 0
  patch_frechet_weight: 2
  reconstruction_weight: 2.5
  bn_calibration_batches: 16
  compile_from_step: 4000
  compile_from_minutes: 15
  validate_every: 500
  preview_every: 500

for-coco:
  train: {snapshot_epochs: 5}
