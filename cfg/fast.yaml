# 256 pixels at little cost: a 128-pixel generator with a detail block. docs/method.md describes the recipe.
extends: small
checkpoint_minutes: 5

data:
  zoom: 1.1875  # As in the published scores.

encoder:
  image_size: 224

generator:
  initial_widths: [256, 256, 128]
  refined_widths: [16, 16]
  layout_blocks: true
  detail_width: 8

discriminator:
  backbones: [efficientnet_lite0.ra_in1k, vit_small_patch16_224.dino]
  backbone_image_size: 224
  transformer_image_size: 128
  extra_downsampling_layers: 1
  width: 24
  contrastive_weight: 0.3
  word_weight: 0.15

pretrain:
  steps: 3000
  lr_decay: 0.93
  cached_crops: 0
  validate_every: 500

train:
  minutes: 55
  learning_rate: 0.001
  generator_lr_multiplier: 2
  kl_weight: 16
  frechet_weight: 16
  patch_frechet_weight: 2.5
  ema_decay: 0.9995
  export_discriminator: true
  compile_from_minutes: 10
  validate_every: 2000
  preview_every: 2000

for-coco:
  train: {snapshot_epochs: 5}
