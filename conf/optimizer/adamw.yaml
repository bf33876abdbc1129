# Adam with decoupled weight decay.
name: adamw
