"""Softmax regression with the Message API and a stock strategy."""
