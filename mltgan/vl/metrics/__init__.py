"""The metrics of the vision-language tasks: VQA accuracy, retrieval recall and box IoU."""
