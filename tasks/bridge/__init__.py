"""The crossing to tf.data and to seqio's classes, and the private names of TensorFlow,
seqio and gin.
"""
