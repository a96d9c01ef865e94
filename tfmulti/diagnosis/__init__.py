"""Measurements that explain a result or a speed."""
