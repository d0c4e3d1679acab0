"""Trainer's ML policies: a module each, whose `read` gives the policy and the roles as it wants them."""
