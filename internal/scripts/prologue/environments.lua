-- Older servers have getfenv and setfenv, which expose the real globals.
for _, name in ipairs({'getfenv', 'setfenv'}) do
  local real = rawget(_G, name)
  if real then
    twins[real] = function(...)
      if current_mode() then refuse('ERR a script cannot use ' .. name .. ' under key rules or a namespace') end
      return escape(real(...), 1)
    end
  end
end
