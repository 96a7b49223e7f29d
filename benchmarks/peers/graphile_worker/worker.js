// `node worker.js` installs the schema, and `node worker.js JOBS` works until it has run that many.
import { Logger, makeWorkerUtils, run } from "graphile-worker";

const connectionString = process.env.ANDON_DATABASE_URL;
const logger = new Logger(() => () => {});
const total = Number(process.argv[2] ?? 0);
const utils = await makeWorkerUtils({ connectionString, logger });
await utils.migrate();

// It keeps no history, so the time from its first job to its last completion is recorded here.
async function record(database, started) {
  while ((await database.query("SELECT max(id) FROM graphile_worker._private_jobs")).rows[0].max) {
    await new Promise((resolve) => setTimeout(resolve, 5));
  }
  await database.query("INSERT INTO timing VALUES ($1, $2)", [total, (performance.now() - started) / 1000]);
}

if (total) {
  let started;
  let count = 0;
  const nothing = () => {
    started ??= performance.now();
    if (++count === total) utils.withPgClient((database) => record(database, started));
  };
  const worker = {
    concurrentJobs: 24,
    maxPoolSize: 25,
    localQueue: { size: 5000 },
    completeJobBatchDelay: 0,
    failJobBatchDelay: 0,
  };
  await run({ connectionString, logger, taskList: { nothing }, parsedCronItems: [], preset: { worker } });
} else {
  await utils.release();
}
