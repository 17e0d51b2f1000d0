"""Only the delete gate, and the function for flotil's own records, may send a DELETE."""

import ast
import re
from pathlib import Path

import pytest

import flotil

SOURCE = Path(flotil.__file__).parent
ALLOWED = {
    "engine/guard.py": ["self._client.delete"],
    "kube/records.py": ["client.delete"],
    "kube/client.py": ["'DELETE'"],
    # A broker is an HTTP service outside the cluster.
    "lifecycle/clusterdef/brokers.py": ["'DELETE'"],
    "spec/clusterdef.py": ["'DELETE'"],
    # The dashboard serves this route, which signs a person out.
    "ui/access/routes.py": ["web.delete"],
}
# What else has a `delete`. Each is in src, so its own requests are checked as well.
NOT_A_CLIENT = re.compile(r"DeleteGate(\.of)?|[\w.]*gate|side|self\._source|actions|teardown")


def ways_to_delete(source):
    """Each use of a `delete` method that may be the client's, and each naming of the HTTP verb."""
    found = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(attr="delete", value=owner):
                if not NOT_A_CLIENT.fullmatch(re.sub(r"\(.*", "", ast.unparse(owner))):
                    found.append(ast.unparse(node))
            case ast.Constant(value="DELETE"):
                found.append(ast.unparse(node))
            case ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(value="delete"), *_]):
                found.append(ast.unparse(node))
            case ast.Call(
                func=ast.Attribute(attr="request" | "call"), args=[ast.Constant(value="delete"), *_]
            ):
                found.append(ast.unparse(node))
    return found


def test_there_is_no_other_path_to_a_delete_request():
    found = {
        name: ways
        for path in SOURCE.rglob("*.py")
        # The sandbox plays the kubelet, and deletes its own test namespaces.
        if not (name := path.relative_to(SOURCE).as_posix()).startswith("sandbox/")
        and (ways := ways_to_delete(path.read_text()))
    }
    assert found == ALLOWED, "Use engine.guard.DeleteGate, or kube.delete_record."


@pytest.mark.parametrize(
    "line",
    [
        "await run.client.delete(resource, namespace, name)",
        "api = run.client; await api.delete(resource, namespace, name)",
        "remove = functools.partial(side.client.delete, resource)",
        "await gate._client.delete(resource, namespace, name)",
        "await getattr(client, 'delete')(resource, namespace, name)",
        "await client.request('DELETE', path)",
        "await transport.call('delete', path)",
    ],
)
def test_another_path_is_noticed(line):
    assert ways_to_delete(f"async def shortcut():\n    {line}")
