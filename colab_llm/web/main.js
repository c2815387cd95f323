import * as connect from "./connect.js";
import { $, ignoreStrayDoubleClicks } from "./dom.js";
import * as maths from "./maths.js";
import * as models from "./models.js";
import * as settings from "./settings.js";
import * as sidebar from "./sidebar.js";
import * as status from "./status.js";
import * as thread from "./thread.js";
import * as toast from "./toast.js";

for (const part of [status, models, settings, connect, toast, thread, sidebar]) part.start();
status.events.addEventListener("change", maths.resume);
ignoreStrayDoubleClicks();

const TABS = ["chat", "connect"];
for (const chosen of TABS) {
  $(`show-${chosen}`).onclick = () => {
    for (const tab of TABS) {
      $(tab).hidden = tab !== chosen;
      $(`show-${tab}`).ariaPressed = tab === chosen;
    }
  };
}
