// An agent that knows nothing of Andon, and runs a tool in a process of its own.
// With ANDON_DATABASE_URL set:
//
//     andon run --scope agent:node -- node examples/node_agent.mjs    # and, in another terminal:
//     andon stop agent:node                                           # ends the tool too

import { spawn } from "node:child_process";
import { setTimeout as sleep } from "node:timers/promises";

// In a session of its own, as agents start their shells and MCP servers.
const tool = spawn("sleep", ["600"], { detached: true, stdio: "ignore" });
console.log(`started a tool with pid ${tool.pid}`);

// SIGTERM is the chance to tidy up. SIGKILL follows after two seconds.
process.on("SIGTERM", () => {
  console.log("saving my notes");
  process.exit();
});

for (let turn = 1; ; turn++) {
  console.log(`turn ${turn}`);
  await sleep(500);
}
