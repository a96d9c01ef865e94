"""Refuse a step that divides by `num_replicas_in_sync`, wherever the program has kept that number.

`MirroredStrategy` adds up the replicas' gradients, so its steps divide their mean loss by the
number of replicas. Our step sees the whole batch, and would get a fraction of the gradient.
"""
