"""What optimizers, batch norm and callbacks do differently in a scope of several devices."""
