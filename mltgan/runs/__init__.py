"""What the workflows share: config resolution, training sessions, and stored samples and scores."""
