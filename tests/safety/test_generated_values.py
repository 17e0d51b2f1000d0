"""Charts that make passwords, certificates and names by chance, with no `lookup` to keep them."""

import base64
import json

import pytest
import yaml

import flotil
from tests.project.importing.support import shell
from tests.safety.test_charts import SECRET, WEB, bundle_of, job, password, release
from tests.sources.conftest import home, on_path, tools  # noqa: F401
from tests.sources.helm.support import chart, config_map, write
from tests.support import objects as o
from tests.support.harness import failure

pytestmark = pytest.mark.usefixtures("on_path", "home")

TLS = """
{{- $ca := genCA "ca" 365 }}
{{- $cert := genSignedCert "web" nil (list (.Values.host | default "web")) 365 $ca }}
apiVersion: v1
kind: Secret
metadata: {name: tls}
data: {ca.crt: {{ $ca.Cert | b64enc }}, tls.crt: {{ $cert.Cert | b64enc }}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: trust}
data: {ca: {{ $ca.Cert | quote }}}
"""
DATABASE = """
{{- $password := randAlphaNum 20 }}
apiVersion: v1
kind: Secret
metadata: {name: db}
data: {password: {{ $password | b64enc }}}
---
apiVersion: v1
kind: Secret
metadata: {name: client}
stringData: {url: "postgres://app:{{ $password }}@{{ .Values.host | default "db" }}/app"}
"""
NAMED = config_map("run-{{ randAlpha 8 | lower }}", size=".Values.size")
FILES = WEB | {"templates/db.yaml": DATABASE, "templates/run.yaml": NAMED}


async def data(app, manifest):
    found = (await app.kube.get(manifest))["data"]
    if manifest["kind"] != "Secret":
        return found
    return {key: base64.b64decode(value).decode() for key, value in found.items()}


async def assert_no_write(app, bundle):
    assert not (await flotil.plan(bundle, app.cluster)).has_changes
    async with app.kube.audit() as requests:
        result = await flotil.apply(bundle, app.cluster)
    assert (requests.writes, result.warnings) == ([], ())


def record_of(app):
    return o.secret(f"{app.id.inventory}-hooks")


@pytest.mark.long
async def test_an_unchanged_chart_keeps_what_it_generated(app, tmp_path):
    folder = chart(tmp_path / "db", FILES)
    await flotil.apply(release(app, tmp_path), app.cluster)
    made = await data(app, SECRET)
    await assert_no_write(app, release(app, tmp_path))
    write(folder, {"README.md": "A new line."})
    async with app.kube.audit() as requests:
        await flotil.apply(release(app, tmp_path), app.cluster)
    # The inventory records the chart's new revision.
    assert set(requests.writes) == {f"patch configmaps/{app.id.inventory}"}

    await app.kube.delete(SECRET)
    await flotil.apply(release(app, tmp_path), app.cluster)
    assert await data(app, SECRET) == made
    inventory = await app.kube.get(o.config_map(app.id.inventory))
    assert made["password"] not in json.dumps(inventory)
    await app.destroy()
    assert await app.kube.is_gone(record_of(app))


@pytest.mark.long
async def test_other_values_keep_the_password_and_say_what_is_generated_anew(app, tmp_path):
    chart(tmp_path / "db", FILES | {"templates/tls.yaml": TLS})
    await flotil.apply(release(app, tmp_path), app.cluster)
    made, tls = await data(app, SECRET), await data(app, o.secret("tls"))
    await app.kube.delete(o.config_map("trust"))
    await flotil.apply(release(app, tmp_path), app.cluster)
    assert await data(app, o.config_map("trust")) == {"ca": tls["ca.crt"]}

    plan = await flotil.plan(moved := release(app, tmp_path, host="other"), app.cluster)
    assert made["password"] not in repr(plan)
    assert [text.split(", so ")[1].split(". To")[0] for text in sorted(plan.warnings)] == [
        "ConfigMap/trust gets newly generated values at data.ca",
        "Secret/tls gets newly generated values at data.ca.crt, data.tls.crt",
    ]
    await flotil.apply(moved, app.cluster, expect=plan.digest)
    assert await data(app, SECRET) == made
    url = f"postgres://app:{made['password']}@other/app"
    assert await data(app, o.secret("client")) == {"url": url}
    new = await data(app, o.secret("tls"))
    assert new["tls.crt"] != tls["tls.crt"]
    assert await data(app, o.config_map("trust")) == {"ca": new["ca.crt"]}
    await assert_no_write(app, moved)


@pytest.mark.long
async def test_with_nothing_stored_the_values_on_the_cluster_are_kept(app, tmp_path):
    chart(tmp_path / "db", FILES | {"templates/tls.yaml": TLS})
    await flotil.apply(release(app, tmp_path), app.cluster)
    await app.kube.delete(record_of(app))
    assert not (await flotil.plan(release(app, tmp_path), app.cluster)).has_changes
    await flotil.apply(release(app, tmp_path), app.cluster)
    await assert_no_write(app, release(app, tmp_path))

    made = await data(app, SECRET)
    await app.kube.delete(record_of(app))
    await flotil.apply(release(app, tmp_path, host="xy"), app.cluster)
    url = f"postgres://app:{made['password']}@xy/app"
    assert await data(app, o.secret("client")) == {"url": url}


@pytest.mark.long
async def test_a_failed_install_that_is_corrected_keeps_its_password(app, tmp_path):
    chart(tmp_path / "db", {"templates/db.yaml": password(), "templates/a.yaml": job("a")})
    await failure(flotil.apply(release(app, tmp_path, fail=True), app.cluster))
    made = await data(app, SECRET)
    await app.kube.delete(o.job("a"))
    await flotil.apply(release(app, tmp_path), app.cluster)
    assert await data(app, SECRET) == made


@pytest.mark.long
async def test_the_time_and_a_hook_with_a_random_name_are_no_change(app, tmp_path):
    hook = job("migrate-{{ randAlpha 5 | lower }}", "helm.sh/hook: 'pre-install,pre-upgrade'")
    files = {"templates/a.yaml": config_map("a", at="now | unixEpoch"), "templates/b.yaml": hook}
    chart(tmp_path / "db", files)
    await flotil.apply(release(app, tmp_path), app.cluster)
    await assert_no_write(app, release(app, tmp_path))


@pytest.mark.long
async def test_a_salted_hash_follows_the_password_that_lookup_finds(app, tmp_path):
    template = """
{{- $old := lookup "v1" "Secret" .Release.Namespace "db" }}
{{- $password := dig "data" "password" (randAlphaNum 20 | b64enc) $old }}
apiVersion: v1
kind: Secret
metadata: {name: db}
data: {password: {{ $password }}, htpasswd: {{ htpasswd "app" (b64dec $password) | b64enc }}}
"""
    chart(tmp_path / "db", {"templates/db.yaml": template})
    await flotil.apply(release(app, tmp_path), app.cluster)
    made = await data(app, SECRET)
    await assert_no_write(app, release(app, tmp_path))
    await app.kube.delete(SECRET)
    await flotil.apply(release(app, tmp_path), app.cluster)
    assert not set(made.values()) & set((await data(app, SECRET)).values())


GUARDED = """
{{- $old := lookup "v1" "Secret" .Release.Namespace "db" }}
apiVersion: v1
kind: Secret
metadata: {name: db}
data:
  password: {{ dig "data" "password" (randAlphaNum 20 | b64enc) $old }}
  user: {{ .Values.user | default "app" | b64enc }}
"""
RESTARTED = """
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata:
      labels: {app: web}
      annotations:
        checksum: {{ include (print .Template.BasePath "/db.yaml") . | sha256sum | quote }}
    spec:
      containers: [{name: app, image: example.test/app:1, resources: {requests: {cpu: 0.5}}}]
"""


@pytest.mark.long
@pytest.mark.parametrize("more", [{}, {"templates/tls.yaml": TLS}])
async def test_adoption_keeps_a_checksum_that_only_the_install_could_make(app, tmp_path, more):
    files = {"templates/db.yaml": GUARDED, "templates/web.yaml": RESTARTED} | more
    installed = shell(f"helm template db {chart(tmp_path / 'db', files)}")
    objects = list(filter(None, yaml.safe_load_all(installed)))
    for each in objects:
        await app.kube.create(each)

    async def state():
        found = [await app.kube.get(each) for each in objects]
        return [(each.get("data"), each.get("spec")) for each in found]

    async def template():
        return (await app.kube.get(o.deployment("web")))["spec"]["template"]

    before, first = await state(), await template()
    changed = await flotil.plan(release(app, tmp_path, user="other"), app.cluster, adopt=True)
    [web] = (each for each in changed.changes if each.ref.kind == "Deployment")
    assert "checksum" in repr(web.fields)
    await flotil.apply(release(app, tmp_path), app.cluster, adopt=True)
    assert await state() == before
    await assert_no_write(app, release(app, tmp_path))
    await flotil.apply(release(app, tmp_path, unused=1), app.cluster)
    assert await template() == first
    await flotil.apply(release(app, tmp_path, user="other"), app.cluster)
    assert await template() != first


@pytest.mark.long
async def test_a_charts_tests_run_last_and_only_if_asked(app, tmp_path):
    hooks = {
        "templates/tests/a.yaml": job("a-{{ randAlpha 5 | lower }}", "helm.sh/hook: test"),
        "templates/z.yaml": config_map("z", size="1").replace(
            "\ndata:",
            "\n  annotations: {helm.sh/hook: post-upgrade, helm.sh/hook-weight: '9'}\ndata:",
        ),
    }
    chart(tmp_path / "db", WEB | hooks)

    def tested(**values):
        return bundle_of(app, tmp_path, {"helm": {"chart": "db", "values": values, "tests": True}})

    await flotil.apply(release(app, tmp_path, fail=True), app.cluster)
    async with app.kube.audit() as requests:
        await flotil.apply(tested(size=2), app.cluster)
    written = [each.partition(" ")[2] for each in requests.writes]
    assert written.index("configmaps/z") < min(
        at for at, each in enumerate(written) if each.startswith("jobs/a-")
    )
    await assert_no_write(app, tested(size=2))
    with pytest.raises(flotil.RunError, match="Job"):
        await flotil.apply(tested(size=3, fail=True), app.cluster)
