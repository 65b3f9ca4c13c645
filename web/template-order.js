// ComfyUI lists a pack's templates in the order that the disk holds them, which on Linux and macOS is no order at all.
// This sorts Easel's own, so that the numbered ones come first.
import { api } from "../../scripts/api.js";

const pack = decodeURIComponent(import.meta.url.split("/").at(-2));
const listTemplates = api.getWorkflowTemplates;

api.getWorkflowTemplates = async function (...args) {
    const templates = await listTemplates.apply(this, args);
    templates[pack]?.sort();
    return templates;
};
