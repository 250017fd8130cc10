"""Where nodes run. A runtime is only a Flower Grid."""
