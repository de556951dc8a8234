# A reduced `small` for the synthetic birds of `mltgan demo`. The minutes cap the GAN's steps on a slow machine.
extends: small

data:
  validation_share: 0
  flip: false

encoder:
  image_size: 64
  width: 128

generator:
  initial_widths: [128, 64]
  width: 16

discriminator:
  backbone_image_size: 64
  contrastive_weight: 1

pretrain:
  steps: 400

train:
  steps: 1700
  minutes: 3.1
  compile: false
  preview_every: 300
  # The demo's steps and weights were tuned without these.
  generator_lr_multiplier: 1
  orthogonalize_gradients: false
  patch_frechet_weight: 0
  reconstruction_weight: 0
