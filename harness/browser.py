"""ComfyUI's front end in headless Chromium, with all requests blocked except those to the test server."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from playwright.sync_api import Page, sync_playwright

from .server import PACK_NAME, STARTUP_TIMEOUT_SECONDS, Graph, Server
from .workflows import LOADER_OUTPUT_OFFSETS

CHROMIUM_FLAGS = (
    "--disable-gpu --disable-software-rasterizer --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update"
)
# Missing models are expected. The other settings reduce the rendering cost on a machine without a GPU.
FRONT_END_SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Workflow.ShowMissingModelsWarning": False,
    "Comfy.Minimap.Visible": False,
    "Comfy.Appearance.DisableAnimations": True,
    "LiteGraph.Canvas.MaximumFps": 2,
    "Comfy.Workflow.WorkflowTabsPosition": "Sidebar",
}
REPLACE_LOADERS_SCRIPT = """([outputs, stubLoaders]) => {
    for (const loader of app.graph.nodes.filter(node => node.type in outputs)) {
        const [type, widgets] = stubLoaders[loader.type], added = LiteGraph.createNode(type);
        app.graph.add(added);
        added.pos = loader.pos;
        added.widgets?.forEach(widget => widget.value = widgets[widget.name]);
        for (const link of [...app.graph.links.values()].filter(link => link.origin_id == loader.id)) {
            const target = app.graph.getNodeById(link.target_id);
            added.connect(outputs[loader.type] + link.origin_slot, target, link.target_slot);
        }
        app.graph.remove(loader);
    }
}"""
SERIALIZE_GRAPH_SCRIPT = "JSON.parse(JSON.stringify(app.graph.serialize()))"
SET_WIDGETS_SCRIPT = """values => {
    const set = (node, overrides) => node.widgets?.forEach(widget => {
        widget.value = widget.name == "control_after_generate" ? "fixed" : overrides?.[widget.name] ?? widget.value;
    });
    for (const node of app.graph.nodes) {
        const inner = node.subgraph?.nodes.map(part => [part, values[`${node.id}:${part.id}`]]) ?? [];
        inner.forEach(pair => set(...pair));
        set(node, Object.assign({}, values[node.id], ...inner.map(pair => pair[1])));
    }
}"""
# computeSize's width is unusable: once a video preview has loaded, it always exceeds the node's width.
NODE_BOUNDS_SCRIPT = """() => app.graph.nodes.map(node => {
    const [[left, top], width, height] = [node.pos, node.size[0], Math.max(node.size[1], node.computeSize()[1])];
    return [node.title, [left, top - LiteGraph.NODE_TITLE_HEIGHT, left + width, top + height]];
})"""
# Connects a subgraph to the loaders and to Save Image, and removes all other nodes.
SWAP_IN_SUBGRAPH_SCRIPT = """links => {
    const added = app.graph.nodes.find(node => node.subgraph);
    const save = app.graph.nodes.find(node => node.type == "SaveImage"), retained = new Set([added, save]);
    added.inputs.forEach((input, slot) => {
        if (input.widget) return;
        const [id, output] = links[input.name], source = app.graph.getNodeById(id);
        source.connect(output, added, slot);
        retained.add(source);
    });
    added.connect(0, save, 0);
    app.graph.nodes.filter(node => !retained.has(node)).forEach(node => app.graph.remove(node));
}"""
TEMPLATE_CARD_SELECTOR = "[data-testid^=template-workflow-]"
# Front end 1.62 renders the cards in pages, and adds one whenever the list is scrolled to its end.
LOAD_CARDS_SCRIPT = """([selector, count]) => {
    const cards = [...document.querySelectorAll(selector)];
    for (let element = cards[0]; element; element = element.parentElement) element.scrollTop = element.scrollHeight;
    return cards.length >= count;
}"""
SUBGRAPH_NODE_SCRIPT = "app.graph.nodes.find(node => node.subgraph)"
# Without a GPU, each frame of an animation or a blur is rendered on the CPU.
NO_ANIMATION_CSS = "*, ::before, ::after { animation: none !important; backdrop-filter: none !important; }"
THROTTLE_FRAME_RATE_SCRIPT = """window.requestAnimationFrame = draw => setTimeout(() => draw(performance.now()), 100);
window.cancelAnimationFrame = id => clearTimeout(id);"""
POLL_INTERVAL_MILLISECONDS = 100  # Playwright's default polling requests an animation frame each time


@dataclass(frozen=True)
class FrontEnd:
    page: Page
    server: Server

    def wait_until(self, condition: str) -> None:
        """Wait until the JavaScript expression `condition` is truthy."""
        self.page.wait_for_function(f"() => {condition}", polling=POLL_INTERVAL_MILLISECONDS)

    def open_first_template(self) -> list[str]:
        """Open the first template through the template browser, and return all template names in display order."""
        self.clear()
        self.page.evaluate("app.extensionManager.command.execute('Comfy.BrowseTemplates')")
        dialog = self.page.get_by_role("dialog")
        dialog.get_by_text(PACK_NAME, exact=True).first.dispatch_event("click")
        cards = dialog.locator(TEMPLATE_CARD_SELECTOR)
        dialog.locator("[data-testid^=template-workflow-method-]").first.wait_for(state="attached")
        template_count = len(self.server.get("workflow_templates")[PACK_NAME])
        self.page.wait_for_function(
            LOAD_CARDS_SCRIPT, arg=[TEMPLATE_CARD_SELECTOR, template_count], polling=POLL_INTERVAL_MILLISECONDS
        )
        names = cards.evaluate_all("cards => cards.map(card => card.dataset.testid)")
        cards.first.dispatch_event("click")
        dialog.wait_for(state="hidden")
        self.wait_until("app.graph.nodes.length")
        return [name.removeprefix("template-workflow-") for name in names]

    def open_template(self, name: str) -> None:
        """Load the template `name` directly, since the template browser takes seconds to render."""
        self.clear()
        workflow = self.server.get(f"api/workflow_templates/{PACK_NAME}/{name}.json")
        self.page.evaluate("async text => { await app.loadGraphData(JSON.parse(text)) }", json.dumps(workflow))

    def add_from_search(self, query: str) -> None:
        """Add the node or blueprint named `query` through the node search dialog."""
        node_count = self.page.evaluate("app.graph.nodes.length")
        self.page.evaluate("app.extensionManager.command.execute('Workspace.SearchBox.Toggle')")
        self.page.locator("input[role=combobox]:visible").fill(query)
        self.page.get_by_role("option").filter(has_text=query).first.dispatch_event("click")
        self.wait_until(f"app.graph.nodes.length > {node_count}")
        self.page.get_by_role("dialog").wait_for(state="detached")  # an open dialog intercepts Run's shortcut

    def swap_in_subgraph(self, links: Mapping[str, list[Any]]) -> None:
        """Replace the template's nodes with the subgraph. `links` maps each input name to [node id, output index]."""
        self.page.evaluate(SWAP_IN_SUBGRAPH_SCRIPT, links)

    def get_subgraph_controls(self) -> Any:
        """Return the subgraph node's widget values by name."""
        return self.page.evaluate(f"Object.fromEntries({SUBGRAPH_NODE_SCRIPT}.widgets.map(w => [w.name, w.value]))")

    def set_subgraph_control(self, name: str, value: object) -> None:
        """Set the subgraph node's widget `name` to `value`.

        A text area is typed into. Any other widget is drawn on the canvas, and is set as its pop-up editor sets it.
        """
        node = self.page.evaluate_handle(SUBGRAPH_NODE_SCRIPT)
        widget = node.evaluate_handle("(node, name) => node.widgets.find(widget => widget.name == name)", name)
        if text_area := widget.get_property("element").as_element():
            node.evaluate("node => app.canvas.centerOnNode(node)")
            text_area.fill(str(value))
        else:
            widget.evaluate("(widget, value) => { widget.value = value; widget.callback(value) }", value)

    def get_node_bounds(self) -> Any:
        """Return [title, [left, top, right, bottom]] for each node, as this ComfyUI version renders it."""
        return self.page.evaluate(NODE_BOUNDS_SCRIPT)

    def open_file(self, path: Path) -> None:
        """Load the workflow at `path`, as the Workflow > Open menu item does."""
        self.clear()
        self.page.locator("#comfy-file-input").set_input_files(path)
        self.wait_until("app.graph.nodes.length")

    def clear(self) -> None:
        self.page.keyboard.press("Escape")  # closes the error dialog of a previous run
        self.page.evaluate("app.graph.clear()")

    def get_missing_node_types(self) -> Any:
        return self.page.evaluate("app.graph.nodes.map(n => n.type).filter(t => !LiteGraph.registered_node_types[t])")

    def export_api_graph(self) -> Graph:
        """Return the API-format graph that the Run button would submit."""
        graph: Graph = self.page.evaluate("async () => (await app.graphToPrompt()).output")
        return graph

    def get_saved_widget_values(self) -> Any:
        """Return the serialized widget values by node id."""
        return {
            node["id"]: node.get("widgets_values", []) for node in self.page.evaluate(SERIALIZE_GRAPH_SCRIPT)["nodes"]
        }

    def replace_loaders(self, stub_loaders: Mapping[str, tuple[str, dict[str, Any]]]) -> None:
        self.page.evaluate(
            REPLACE_LOADERS_SCRIPT, [LOADER_OUTPUT_OFFSETS, {key: list(value) for key, value in stub_loaders.items()}]
        )

    def set_widgets(self, values: Mapping[str, Mapping[str, Any]]) -> None:
        """Set `values` by node id and widget name, and fix all seeds so that a run leaves the graph unchanged."""
        self.page.evaluate(SET_WIDGETS_SCRIPT, values)

    def run(self) -> list[Path]:
        self.server.post("history", {"clear": True})  # the page fetches the whole history on each queue change
        with self.page.expect_response(
            lambda response: response.url.endswith("/prompt") and response.request.method == "POST"
        ) as response_info:
            self.page.keyboard.press("Control+Enter")
        return self.server.wait_for_outputs(response_info.value.json())

    def get_last_prompt(self) -> Graph:
        """Return the graph that the server received for the last `run`."""
        (entry,) = self.server.get("history").values()
        graph: Graph = entry["prompt"][2]
        return graph


@contextmanager
def open_front_end(server: Server) -> Iterator[FrontEnd]:
    server.post("settings", FRONT_END_SETTINGS)
    with sync_playwright() as playwright:
        executable_path = os.environ.get("CHROMIUM") or shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=executable_path, args=CHROMIUM_FLAGS.split())
        page = browser.new_page(locale="en-US", viewport={"width": 1100, "height": 640}, reduced_motion="reduce")
        page.route(lambda url: not url.startswith(f"{server.url}/"), lambda route: route.abort())
        page.set_default_timeout(STARTUP_TIMEOUT_SECONDS * 1000)
        page.add_init_script(THROTTLE_FRAME_RATE_SCRIPT)
        page.goto(server.url, wait_until="commit")
        front_end = FrontEnd(page, server)
        front_end.wait_until("document.head")
        page.add_style_tag(content=NO_ANIMATION_CSS)
        front_end.wait_until("window.app?.graph?.nodes.length && app.extensionManager")
        page.set_default_timeout(120_000)
        yield front_end
        browser.close()
