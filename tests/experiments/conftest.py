from tests.fake_machine import machine as machine
