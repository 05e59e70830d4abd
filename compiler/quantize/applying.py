def apply_plan(*a):
    raise NotImplementedError
