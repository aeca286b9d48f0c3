-- Redefines run, so that PUBLISH, SPUBLISH and PUBSUB return the subscribers in the call context, whose format
-- callcontext.go describes. The node still runs the command, and so checks its arguments and permissions.
local run_command, parsed_context, sections = run
local function run(...)
  if not context then return run_command(...) end
  local name, first, second = ...
  name = type(name) == 'string' and string.lower(name)
  local reply = run_command(...)
  if name ~= 'publish' and name ~= 'spublish' and name ~= 'pubsub' or type(reply) == 'table' and reply.err then return reply end

  if parsed_context ~= context then
    parsed_context, sections = context, {}
    local offset, section = string.match(context, '\n.-\n()')
    while offset <= #context do
      local count, length, start = string.match(context, '^(%d+),(%d+):()', offset)
      if count then
        section[string.sub(context, start, start + length - 1)], offset = tonumber(count), start + length
      else
        section = {}
        sections[string.sub(context, offset, offset)], offset = section, offset + 1
      end
    end
  end

  local subcommand = name == 'pubsub' and string.lower(first) or ''
  local counts = sections[(name == 'spublish' or string.find(subcommand, '^shard')) and 'S' or 'C']
  if not counts then return reply end
  $GLOB
  local function matches(pattern, channel)
    if channel == '' then return pattern == '' end
    return matches_glob(pattern, channel)
  end
  if name ~= 'pubsub' then
    local channel = first .. ''
    reply = counts[channel] or 0
    for pattern, count in pairs(name == 'publish' and sections.P or {}) do
      if matches(pattern, channel) then reply = reply + count end
    end
  elseif subcommand == 'numpat' then
    reply = sections.N['']
  elseif string.find(subcommand, 'numsub$') then
    for i = 2, #reply, 2 do reply[i] = counts[reply[i - 1]] or 0 end
  elseif string.find(subcommand, 'channels$') then
    reply = {}
    for channel in pairs(counts) do
      if not second or matches(second .. '', channel) then reply[#reply + 1] = channel end
    end
  end
  return reply
end
