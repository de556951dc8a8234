"""The text-image encoder that conditions the generator (DAMSM, plus MLT-GAN's fusion), its losses and its training."""
