-- Restricts whole-keyspace commands to one database of a namespace. A handler returns true and the reply, or
-- nothing if the call is to be sent normally.
local handlers = {}
in_namespace = {handlers = handlers, sort_prefix = function() return prefix end}

-- Every run that needs a handler pays for the closures of this file, so those of the rarely used ones are created on demand.
local listing_handlers
local function handle_listing(call)
  listing_handlers = listing_handlers or (function() $NAMESPACE_LISTING end)()
  return listing_handlers[string.lower(call[1])](call)
end
handlers.keys, handlers.scan, handlers.dbsize, handlers.randomkey, handlers.flushdb =
  handle_listing, handle_listing, handle_listing, handle_listing, handle_listing

function handlers.flushall() refuse(flushall_refusal) end

local function other_database(call)
  refuse('ERR ' .. string.upper(call[1]) .. ' inside a script cannot reach another database of a namespace')
end

local function is_current(database)
  return tostring(database) == (string.match(prefix, ':(%d+)}') or '0')
end

handlers.move, handlers.swapdb = other_database, other_database

handlers.select = function(call)
  if call.n ~= 2 or not redis.acl_check_cmd('select', call[2]) then return end
  if not is_current(call[2]) then other_database(call) end
  return true, {ok = 'OK'}
end

function handlers.copy(call)
  for i = 4, call.n - 1 do
    if option(call[i]) == 'db' then
      if not is_current(call[i + 1]) then other_database(call) end
      call[i + 1] = 0
    end
  end
end
