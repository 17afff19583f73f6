"""Drives ComfyUI's real page, with Playwright."""

import json

from comfyui_server import PACK_NAME, ROOT, get_node_inputs, wait_until

VIEWPORT_SIZE = {"width": 1600, "height": 1000}
# What the page logs with no pack installed: absent optional files, and model links that its own policy blocks.
HOST_ERROR_PATTERNS = (
    "/userdata",
    "user.css",
    "/templates/",
    "core workflow templates",
    "logo index",
    "accessed before initialization",
    "huggingface.co",
)


def load_template(name):
    return json.loads((ROOT / "workflows" / f"{name}.json").read_text(encoding="utf-8"))


class ComfyPage:
    """A browser tab. `errors` collects what it logs."""

    def __init__(self, browser, server, use_vue_nodes):
        settings = {
            "Comfy.TutorialCompleted": True,
            "Comfy.VueNodes.Enabled": use_vue_nodes,
            "Comfy.Minimap.Visible": False,
        }
        server.post("/settings", json=settings)
        self.server = server
        self.errors = []
        self.page = browser.new_page(viewport=VIEWPORT_SIZE)
        self.page.set_default_timeout(120_000)
        self.page.on("console", self._record_console_message)
        self.page.on("pageerror", lambda error: self._record_error(str(error)))
        self.page.goto(server.url)
        self._wait_for_app()

    def _record_console_message(self, message):
        if message.type == "error":
            self._record_error(f"{message.text} {message.location['url']}")

    def _record_error(self, text):
        if not any(pattern in text for pattern in HOST_ERROR_PATTERNS):
            self.errors.append(text)

    def _wait_for_app(self):
        self.page.wait_for_function("() => !!window.app?.extensionManager?.workflow?.activeWorkflow")

    def reload_page(self):
        self.page.reload()
        self._wait_for_app()

    def open_template_from_dialog(self, name):
        self.page.get_by_role("button", name="Templates").first.click()
        self.page.get_by_role("dialog").get_by_text(PACK_NAME, exact=True).first.click()
        self.page.get_by_test_id(f"template-workflow-{name}").click()
        self.page.get_by_role("dialog").wait_for(state="hidden")

    def load_workflow(self, workflow):
        self.page.evaluate("async workflow => { await app.loadGraphData(workflow) }", workflow)

    def serialize_workflow(self):
        return json.loads(self.page.evaluate("() => JSON.stringify(app.graph.serialize())"))

    def get_prompt(self):
        graph = self.page.evaluate("async () => (await app.graphToPrompt()).output")
        return {key: {"class_type": node["class_type"], "inputs": node["inputs"]} for key, node in graph.items()}

    def get_inputs(self, class_type):
        return get_node_inputs(self.get_prompt(), class_type)

    def evaluate_on_node(self, class_type, function, argument=None):
        """Call the JavaScript `function` with the first node of `class_type` and `argument`."""
        script = f"([type, argument]) => {{ ({function})(app.graph.findNodesByType(type)[0], argument) }}"
        self.page.evaluate(script, [class_type, argument])

    def set_widget_values(self, class_type, **values):
        function = """(node, values) => {
            for (const widget of node.widgets) if (widget.name in values) widget.value = values[widget.name];
        }"""
        self.evaluate_on_node(class_type, function, values)

    def connect_new_node(self, class_type, values, target_type, slots):
        """Add a node with widget `values`, and link its outputs to `target_type`: `slots` maps input to output."""
        function = """(target, [type, values, slots]) => {
            const source = app.graph.add(LiteGraph.createNode(type, undefined, { pos: [-2000, 0] }));
            for (const widget of source.widgets ?? []) if (widget.name in values) widget.value = values[widget.name];
            for (const [name, slot] of Object.entries(slots)) source.connect(slot, target, target.findInputSlot(name));
        }"""
        self.evaluate_on_node(target_type, function, [class_type, values, slots])

    def connect_upload(self, name, pixels, target_type, slots):
        self.server.upload_image(name, pixels)
        self.page.evaluate("() => app.refreshComboInNodes()")
        self.connect_new_node("LoadImage", {"image": name}, target_type, slots)

    def run_workflow(self):
        """Press Run, and return the UI outputs by node id."""

        def is_prompt_response(response):
            return response.url.endswith("/prompt") and response.request.method == "POST"

        with self.page.expect_response(is_prompt_response) as posted:
            self.page.get_by_test_id("queue-button").click()
        history = self.server.wait_for_history(posted.value.json()["prompt_id"])
        assert history["status"]["status_str"] == "success", history["status"]["messages"][-1]
        return history["outputs"]

    def get_widget(self, name):
        return ViewportWidget(self.page, name)


class ViewportWidget:
    """The first placement or selection widget. Positions are in the photo's pixels."""

    def __init__(self, page, name):
        self.page = page
        self.root = page.locator(f".crimedit-{name}:visible").first

    def get_part(self, name):
        return self.root.locator(f"[data-part={name}]")

    def wait_for_photo(self):
        self.get_part("photo").wait_for()
        self.root.hover()  # waits until the widget is still

    def _get_photo_transform(self):
        """The photo's origin on screen, and screen pixels per photo pixel."""
        photo = self.get_part("photo")
        box = photo.bounding_box()
        return box["x"], box["y"], box["width"] / float(photo.get_attribute("width"))

    def to_screen(self, x, y):
        left, top, zoom = self._get_photo_transform()
        return left + x * zoom, top + y * zoom

    def get_part_center(self, name):
        left, top, zoom = self._get_photo_transform()
        box = self.get_part(name).bounding_box()
        return (box["x"] + box["width"] / 2 - left) / zoom, (box["y"] + box["height"] / 2 - top) / zoom

    def click_at(self, x, y, **options):
        self.page.mouse.click(*self.to_screen(x, y), **options)

    def drag_between(self, start, end):
        self.page.mouse.move(*self.to_screen(*start))
        self.page.mouse.down()
        self.page.mouse.move(*self.to_screen(*end), steps=2)
        self.page.mouse.up()

    def drag_part(self, name, dx, dy):
        self.get_part(name).hover()  # waits until it is visible, uncovered and still
        x, y = self.get_part_center(name)
        self.drag_between((x, y), (x + dx, y + dy))

    def wait_for_attribute(self, part_name, attribute, predicate):
        part = self.get_part(part_name)
        wait_until(lambda: predicate(part.get_attribute(attribute)), f"{attribute} of {part_name}")
        return part.get_attribute(attribute)
