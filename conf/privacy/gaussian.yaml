mechanism: gaussian
