"""Parameter groups, optimizers, schedules and loss scaling."""
