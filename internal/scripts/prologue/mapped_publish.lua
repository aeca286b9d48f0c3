-- Redefines run, so that messages reach the subscribers that a key mapping would hide. $RELAY_PREFIX is RelayChannelPrefix.
local run_command = run
local function run(...)
  local name, channel, message = ...
  name = type(name) == 'string' and #name >= 7 and #name <= 8 and current_mode() and string.lower(name)
  if name == 'spublish' then
    -- A node checks the arguments and permissions before the channel's slot.
    local reply = redis.pcall(...)
    local problem = failed(reply)
    if not problem or not (string.find(problem, 'non local key', 1, true) or string.find(problem, 'same slot', 1, true)) then return reply end
    local relay = $RELAY_PREFIX .. channel
    if not redis.acl_check_cmd('publish', relay, '') then
      return {err = "NOPERM SPUBLISH inside a script needs the permissions +publish and &" .. $RELAY_PREFIX .. "* for a channel in another slot"}
    end
    if context and string.find(context, '^[^\n]*\n!') then
      return {err = "NOPERM SPUBLISH inside a script needs +pubsub|shardnumsub and +pubsub|shardchannels to count subscribers in another slot"}
    end
    return redis.pcall('publish', relay, message)
  end
  local reply = run_command(...)
  if name ~= 'publish' or failed(reply) or string.byte(channel) ~= 95 then return reply end

  -- Subscribers receive keyspace events in their stored form. This must agree with toStoredForm in package pubsub.
  local kind, database, suffix = string.match(channel, '^__(%l+)@(%d+)__:(.*)')
  local before, key, after = '', nil, ''
  if kind == 'keyspace' or kind == 'subkeyspace' then
    key = suffix
  elseif kind == 'subkeyspaceitem' then
    key, after = string.match(suffix, '^([^\n]*)(\n.*)')
  elseif kind == 'subkeyspaceevent' then
    before, key = string.match(suffix, '^([^|]*|)(.*)')
  elseif kind == 'keyevent' then
    key = message .. ''
  elseif kind == 'subkeyevent' then
    local length, rest = string.match(message, '^(%d+):(.*)')
    if length then key, after = string.sub(rest, 1, length), string.match(rest, '^|.*', length + 1) end
  end
  if not key or not after or string.find(database, '^0.') then return reply end
  local tag
  if prefix then
    tag, database = string.match(prefix, '^{([^:}]*)') .. (database == '0' and '' or ':' .. database), '0'
  else
    tag = not find_rule(key, true) and find_rule(key)
  end
  if not tag or not string.find(tag, '^[^{}]+$') then return reply end
  key = '{' .. tag .. '}' .. key
  if kind == 'keyevent' then
    message = key
  elseif kind == 'subkeyevent' then
    message = #key .. ':' .. key .. after
  else
    suffix = before .. key .. after
  end
  local stored_reply = redis.pcall('publish', '__' .. kind .. '@' .. database .. '__:' .. suffix, message)
  return failed(stored_reply) and stored_reply or reply
end
