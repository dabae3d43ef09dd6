"""A charge that its first try leaves in doubt, and the task that refunds it."""


class Cards:
    def __init__(self, app):
        self.tries, self.refunded = [], []
        self.refund = app.task(lambda name: self.refunded.append(name), name="refund")

    def charge(self, name):
        self.tries.append(name)
        if self.tries.count(name) == 1:
            raise TimeoutError
        return name

    async def acharge(self, name):
        return self.charge(name)
