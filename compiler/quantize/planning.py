def make_plan(*a):
    raise NotImplementedError
