"""A stand-in for the part of Compute Engine's v1 REST API that we use: instances, and a zone's operations."""

import re

from aiohttp import web

ZONE = "/compute/v1/projects/{project}/zones/{zone}"
TOKEN = "dummy-access-token"
PAGE = 2


def refusal(status, reason, message):
    errors = [{"domain": "global", "reason": reason, "message": message}]
    return web.json_response({"error": {"code": status, "message": message, "errors": errors}}, status=status)


class ComputeEngine:
    def __init__(self):
        self.instances, self.operations = {}, {}
        self.out_of_stock = self.quotes_the_request = self.ignores_filters = False
        self.app = web.Application(middlewares=[self.authenticate])
        self.app.add_routes(
            [
                web.post(f"{ZONE}/instances", self.insert),
                web.get(f"{ZONE}/instances", self.list),
                web.delete(f"{ZONE}/instances/{{name}}", self.delete),
                web.post(f"{ZONE}/operations/{{name}}/wait", self.operation),
            ]
        )

    @web.middleware
    async def authenticate(self, request, handler):
        if (given := request.headers.get("Authorization")) != f"Bearer {TOKEN}":
            return refusal(403, "forbidden", f"Required 'compute.instances.list' permission, with {given}")
        return await handler(request)

    async def insert(self, request):
        instance = await request.json()
        name = instance["name"]
        if self.quotes_the_request or not re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", name):
            return refusal(400, "invalid", f"Invalid value for field 'resource.metadata': {instance['metadata']}")
        if name in self.instances:
            return refusal(409, "alreadyExists", f"The resource '{name}' already exists")
        if self.out_of_stock:
            cause = {"code": "ZONE_RESOURCE_POOL_EXHAUSTED", "message": "The zone does not have enough resources."}
            return self.begin(
                httpErrorStatusCode=503, httpErrorMessage="SERVICE UNAVAILABLE", error={"errors": [cause]}
            )
        self.instances[name] = instance | {"status": "PROVISIONING"}
        return self.begin()

    async def list(self, request):
        terms = re.findall(r'\(labels\.([-\w]+) = "([-\w]+)"\)', request.query["filter"])
        wanted = {} if self.ignores_filters else dict(terms)
        found = [each for each in self.instances.values() if wanted.items() <= each.get("labels", {}).items()]
        start = int(request.query.get("pageToken", 0))
        more = {"nextPageToken": str(start + PAGE)} if start + PAGE < len(found) else {}
        return web.json_response({"kind": "compute#instanceList", "items": found[start : start + PAGE], **more})

    async def delete(self, request):
        if self.instances.pop(request.match_info["name"], None) is None:
            return refusal(404, "notFound", "The resource was not found")
        return self.begin()

    async def operation(self, request):
        return web.json_response(self.operations[request.match_info["name"]])

    def begin(self, **outcome):
        """An operation's outcome shows only to one who waits for it."""
        operation = {"kind": "compute#operation", "name": f"operation-{len(self.operations)}"}
        self.operations[operation["name"]] = operation | {"status": "DONE", **outcome}
        return web.json_response(operation | {"status": "RUNNING"})
