"""The crossing to tf.data and seqio, and the private names of TensorFlow, seqio and gin."""
