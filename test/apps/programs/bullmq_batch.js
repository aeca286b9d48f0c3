// BullMQ: adds a number of jobs, then processes them. The arguments after the
// port are that number and the key prefix. Calls go one at a time, so that the
// server does not compete with this program for a core while a script runs.
const assert = require('assert');
const { Queue, Worker } = require('bullmq');
const { host, port, runProgram } = require('./harness');

const count = Number(process.argv[3]);
const prefix = process.argv[4];

runProgram('bullmq_batch', async (abort) => {
  const options = { connection: { host, port }, prefix };
  const queue = new Queue('mail', options).on('error', abort);
  for (let n = 0; n < count; n++) await queue.add('plain', { n });

  const worker = new Worker('mail', async (job) => job.data.n, options).on('error', abort);
  let completed = 0;
  await new Promise((resolve) => worker.on('completed', () => ++completed === count && resolve()));
  await worker.close();
  assert.equal(await queue.getCompletedCount(), count);
  return `${count} jobs`;
});
