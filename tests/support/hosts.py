"""Two hosts on one machine, for a test."""

import pytest

from tests.support.processes import Command
from tools import two_hosts


class Hosts(two_hosts.TwoHosts):
    def __enter__(self):
        if not two_hosts.are_possible():
            pytest.skip(two_hosts.NEEDS)
        return super().__enter__()

    def horovodrun(self, *command):
        return Command(*self.on_both(), *command)
