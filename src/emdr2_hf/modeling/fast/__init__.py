"""The cheap ways to compute a backbone's function. Only `t5_engine` knows the inside of one."""
