-- Defines run, a substitute for redis.pcall that takes and returns client names.

-- The mode is nil while a library function runs directly, and not through its wrapper function.
local function current_mode() return prefix and in_namespace or rules and under_rules end

local function restore_error(reply, clients)
  for stored, name in pairs(clients) do
    local first, last = string.find(reply.err, "'" .. stored .. "'", 1, true)
    if first then
      reply.err = string.sub(reply.err, 1, first) .. name .. string.sub(reply.err, last)
      return
    end
  end
end

local function restore_streams(reply, clients)
  for _, stream in ipairs(reply) do stream[1] = clients[stream[1]] end
  if not reply.map then return end
  local streams = {}
  for stored, entries in pairs(reply.map) do streams[clients[stored]] = entries end
  reply.map = streams
end

local pops = ' blpop brpop bzpopmin bzpopmax lmpop blmpop zmpop bzmpop '

local function run(...)
  local mode = current_mode()
  if not mode then return redis.pcall(...) end
  local call = {n = select('#', ...), ...}
  local name, shape = identify(call)
  if not shape then return send(call) end
  if mode.handlers[name] then
    local handled, reply = mode.handlers[name](call)
    if handled then return reply end
  end
  local clients = place(call, shape, mode.sort_prefix)
  if shape.kind == 'h' and mode.check_slots then mode.check_slots(name, clients) end
  local reply = send(call)
  if type(reply) ~= 'table' then return reply end
  if reply.err then
    restore_error(reply, clients)
  elseif shape.kind == 'x' then
    restore_streams(reply, clients)
  elseif name == 'ts.info' then
    $SERIES_INFO
  elseif string.find(pops, ' ' .. name .. ' ', 1, true) then
    reply[1] = clients[reply[1]]
  end
  return reply
end

twins[redis.acl_check_cmd] = function(...)
  local call, mode = {n = select('#', ...), ...}, current_mode()
  local shape = mode and select(2, identify(call))
  if shape then place(call, shape, mode.sort_prefix) end
  return redis.acl_check_cmd(unpack(call, 1, call.n))
end
