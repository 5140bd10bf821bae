"""Where ranks meet without horovodrun, and whom their server lets in."""

import concurrent.futures
import http.client
import json
import time
from http import HTTPStatus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.cluster.rendezvous import joining, meeting, server
from harness.cluster.rendezvous.credentials import SECRET_VARIABLE, Credentials
from harness.errors import HarnessError, InputError
from harness.host import launchers

LOOPBACK = "127.0.0.1"


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr(server, "_HOLD_SECONDS", 0.05)
    started = []

    def start(size):
        started.append(server.Server((LOOPBACK, 0), size, Credentials("job", False)))
        return started[-1]

    yield start
    for each in started:
        each.shutdown()
        each.server_close()


def asking(rank, size, host="a", job="job"):
    return server.Registration(rank, size, host, Credentials(job, False).own)


def join(running, asked, timeout=10):
    return joining._register(asked, LOOPBACK, running.server_address[1], timeout)[0]


def request(running, method, path):
    connection = http.client.HTTPConnection(*running.server_address)
    connection.request(method, path, b"address" if method == "PUT" else None)
    response = connection.getresponse()
    return response.status, response.read()


def test_all_ranks_learn_their_hosts_and_the_token_that_the_store_needs(serve):
    running = serve(5)
    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        layouts = pool.map(lambda n: join(running, asking(n, 5, "babca"[n])), range(5))
    assert {json.dumps(x) for x in layouts} == {json.dumps([running.token, [0, 1, 0, 2, 1], None])}
    for path in ("/global/0", f"/{'0' * len(running.token)}/global/0"):
        assert {request(running, x, path)[0] for x in ("PUT", "GET", "DELETE")} == {403}
    assert not running.values
    path = f"/{running.token}:1/global/0"
    assert [request(running, x, path) for x in ("GET", "PUT", "GET")] == [
        *((404, b""), (200, b""), (200, b"address"))
    ]


def test_another_job_secret_or_size_is_refused(serve, monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, "right")
    running = serve(2)
    with pytest.raises(InputError, match="another job"):
        join(running, asking(1, 2, job="other"))
    with pytest.raises(InputError, match="has 2 ranks, not 3"):
        join(running, asking(1, 3))
    monkeypatch.setenv(SECRET_VARIABLE, "wrong")
    with pytest.raises(InputError, match=SECRET_VARIABLE):
        join(running, asking(1, 2))


def test_a_missing_or_doubled_rank_is_named(serve):
    running = serve(3)
    with pytest.raises(HarnessError, match="rank 0, 2 has not started"):
        join(running, asking(1, 3), timeout=0)
    with pytest.raises(HarnessError, match="another process is rank 1"):
        join(running, asking(1, 3), timeout=0)


def test_a_rank_that_ended_while_waiting_can_be_replaced(serve, monkeypatch):
    monkeypatch.setattr(server, "_ABSENT_SECONDS", 0.5)
    running, first = serve(2), asking(0, 2)

    def status(asked):
        return running.register(asked, LOOPBACK, LOOPBACK)[0]

    assert status(asking(1, 2)) == HTTPStatus.ACCEPTED
    time.sleep(0.6)
    assert [status(first), status(asking(1, 2)), status(first)] == [202, 200, 200]
    assert status(asking(1, 2)) == HTTPStatus.ACCEPTED


def test_torchruns_own_port_is_left_to_it():
    variables = {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "a", "MASTER_PORT": "29500"}
    launch = launchers.detect(variables)
    assert meeting.find(launch, variables) == meeting.Meeting("a", 29500, False)
    for port in ("29500", "10000", "19999"):
        variables |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "MASTER_PORT": port}
        assert meeting.find(launch, variables).port not in (int(port), *range(32768, 65536))


def test_a_master_that_only_rank_0_calls_localhost_may_have_other_hosts():
    variables = {"RANK": "0", "WORLD_SIZE": "16", "MASTER_ADDR": "localhost"}
    assert not launchers.detect(variables).spans_hosts
    assert launchers.detect({**variables, "LOCAL_WORLD_SIZE": "8"}).spans_hosts
    assert launchers.detect({**variables, "KUBERNETES_SERVICE_HOST": "10.0.0.1"}).spans_hosts


def test_slurms_lists():
    firsts = {"a[08-10,3]x,b": "a08x", "b,c[1-2]": "b", "c[1-2]-[4,5],d": "c1-4"}
    assert {listing: meeting.first_node(listing) for listing in firsts} == firsts
    step = {"SLURM_PROCID": "6", "SLURM_STEP_NUM_TASKS": "7", "SLURM_NODEID": "3"}
    launch = launchers.detect({**step, "SLURM_STEP_TASKS_PER_NODE": "2(x3),1"})
    assert (launch.rank, launch.size, launch.local_size) == (6, 7, 1)


@given(st.text("ab[]-,019", max_size=12))
def test_any_list_of_nodes_is_read(listing):
    assert not set("[,") & set(meeting.first_node(listing))


JSON = st.recursive(
    st.none() | st.integers(-1, 2) | st.sampled_from(["worker", "chief", "a:1"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["cluster", "task", "type", "index", "worker"]), inner)
    ),
)


@given(JSON)
def test_any_tf_config_gives_a_rank_of_its_job(config):
    launch = launchers.detect({"TF_CONFIG": json.dumps(config)})
    assert 0 <= launch.rank < launch.size
